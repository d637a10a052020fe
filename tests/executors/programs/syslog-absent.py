# Sends datagrams to a service, as syslog's clients do, and only its first node has that service.
# Right: it moves, and finds its socket unconnected.
# case: neighbour=a
import itertools, socket, sys, time

link = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
if sys.argv[1:] == ["neighbour"]:
    link.bind("/tmp/log.sock")
    while True:
        link.recv(99)

link.connect("/tmp/log.sock")
for step in itertools.count(1):
    try:
        link.send(b"x")
    except OSError:
        link.connect_ex("/tmp/log.sock")
    print(step, flush=True)
    time.sleep(0.1)
