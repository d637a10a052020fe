# Keeps writing to an open file in its folder, which must go back with it.
# case: recover
import itertools, time

out = open("results", "w")
for step in itertools.count(1):
    out.write(f"{step}\n")
    out.flush()
    assert len(open(out.name).readlines()) == step, "the output has lost or repeated lines"
    print(step, flush=True)
    time.sleep(0.1)
