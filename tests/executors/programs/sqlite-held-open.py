# case: recover
# Holds databases in its node's own /tmp: one in a thread, one in WAL mode, and one twice.
import itertools, sqlite3, time
from concurrent.futures import ThreadPoolExecutor


def connect(name, mode="delete"):
    db = sqlite3.connect(f"/tmp/{name}", isolation_level=None, check_same_thread=False)
    db.execute(f"pragma journal_mode = {mode}")
    db.execute("create table if not exists steps (step)")
    return db


thread = ThreadPoolExecutor(1)
plain, again, wal = connect("plain"), connect("plain"), connect("wal", "wal")
threads = thread.submit(connect, "threads").result()
for step in itertools.count(1):
    for db in (plain if step % 2 else again, wal, threads):
        db.execute("insert into steps values (?)", [step])
        assert db.execute("select count(*) from steps").fetchone() == (step,)
    print(step, flush=True)
    time.sleep(0.1)
