// Lets the Rust tests call into this process: `POST /METHOD` with JSON arguments, on loopback.

import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';

export function serveCalls(port, call) {
  createServer(async (request, response) => {
    try {
      const data = await call(request.url.slice(1), await json(request));
      response.end(JSON.stringify({ data }));
    } catch (error) {
      response.writeHead(500).end(error.stack);
    }
  }).listen(Number(port), '127.0.0.1');
}
