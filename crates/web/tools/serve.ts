// Serves the page: serve.js FOLDER PORT

import { serve } from "./server.ts";

const [folder = ".", port] = process.argv.slice(2);
try {
  const { origin } = await serve({ "/": folder }, Number(port));
  console.log(`The page is at ${origin}/ until Ctrl-C.`);
} catch (error) {
  console.error(`Cannot serve the page: ${(error as Error).message}. Choose another with --port.`);
  process.exitCode = 1;
}
