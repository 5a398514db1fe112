// Runs the app on @powersync/web, in tabs of one headless Chromium. Each call names its `tab`.
// Usage: CHROMIUM=PATH node web-host.js CONTROL_PORT

import { resolve } from 'node:path';

import { chromium } from 'playwright-core';
import { build, preview } from 'vite';

import { serveCalls } from './control.js';

const site = {
  root: resolve(import.meta.dirname, 'page'),
  logLevel: 'error',
  worker: { format: 'es' },
  build: { outDir: resolve('site'), minify: false },
  preview: { host: '127.0.0.1', port: 0 },
};
await build(site);
const [url] = (await preview(site)).resolvedUrls.local;

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: ['--disable-quic', '--no-proxy-server', '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1'],
});
const profile = await browser.newContext();
const tabs = new Map();

async function open() {
  const page = await profile.newPage();
  page.on('pageerror', console.error);
  await page.goto(url);
  return page;
}

serveCalls(process.argv[2], async (method, { tab, ...args }) => {
  if (!tabs.has(tab)) tabs.set(tab, await open());
  if (method === 'closeTab') return tabs.get(tab).close();
  return tabs.get(tab).evaluate(([method, args]) => globalThis.app[method](args), [method, args]);
});
