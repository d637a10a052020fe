// Node.js's event loop uses io_uring where it finds one.
const fs = require("node:fs/promises");
const http = require("node:http");
const { setTimeout: sleep } = require("node:timers/promises");

async function main() {
  const server = http.createServer(async (_, answer) => answer.end(await fs.readFile("step")));
  await new Promise((ready) => server.listen(0, "127.0.0.1", ready));
  for (let step = 1; ; step++) {
    await fs.writeFile("step", `${step}`);
    console.log(await (await fetch(`http://127.0.0.1:${server.address().port}`)).text());
    await sleep(100);
  }
}

main();
