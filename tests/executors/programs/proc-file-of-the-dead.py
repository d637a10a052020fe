# Still holds /proc/PID/stat of a child that has ended.
# Right: it moves, or is warned of.
# case: warn=/proc
import itertools, subprocess, time

child = subprocess.Popen(["sleep", "1000000"])
held = open(f"/proc/{child.pid}/stat")
child.kill(), child.wait()
for step in itertools.count(1):
    print(step, flush=True)
    time.sleep(0.1)
