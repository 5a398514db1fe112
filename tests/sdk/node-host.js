// Runs the app on @powersync/node, with its database in the working directory.
// Usage: node node-host.js CONTROL_PORT

import * as sdk from '@powersync/node';

import { App } from './app.js';
import { serveCalls } from './control.js';

const app = new App(sdk, { database: { dbFilename: 'app.db', implementation: { type: 'node:sqlite' } } });
serveCalls(process.argv[2], (method, args) => app[method](args));
