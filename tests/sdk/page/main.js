import * as sdk from '@powersync/web';

import { App } from '../app.js';

globalThis.app = new App(sdk, { database: { dbFilename: 'app.db', enableMultiTabs: true }, broadcastLogs: true });
