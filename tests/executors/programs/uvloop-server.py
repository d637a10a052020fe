# case: imports=uvloop
# Its event loop uses io_uring where it finds one.
import asyncio, itertools, uvloop


async def echo(reader, writer):
    while True:
        writer.write(await reader.readline())


async def main():
    server = await asyncio.start_server(echo, "127.0.0.1", 0)
    reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    for step in itertools.count(1):
        writer.write(b"%d\n" % step)
        print(int(await reader.readline()), flush=True)
        await asyncio.sleep(0.1)


uvloop.run(main())
