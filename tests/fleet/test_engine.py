import signal
import socket
import urllib.request

from support.fleet import wait_for


def rules(name):
    return f"version: 1\nrules:\n  - name: {name}\n    on: custom.test\n    do: ignore\n"


def in_force(fleet):
    return fleet.status()["rules"]


def test_rules_are_reloaded_whole_or_not_at_all(fleet):
    fleet.start(rules=rules("first"))
    file = fleet.folder / "rules.yaml"
    file.write_text(rules("second").replace("ignore", "ignroe"))
    error = wait_for(lambda: in_force(fleet)["reload_error"])
    assert "rules.yaml:5:9" in error and in_force(fleet)["names"][0] == "first"

    file.write_text(rules("second"))
    wait_for(lambda: in_force(fleet)["names"][0] == "second")
    assert in_force(fleet)["reload_error"] is None
    fleet.processes["engine"].send_signal(signal.SIGHUP)
    wait_for(lambda: fleet.output("engine").count("rules are now in force") == 2)


def test_a_configmaps_swap_of_links_is_noticed(fleet):
    mount = fleet.folder / "mount"
    for version in ("first", "second"):
        (mount / f"..{version}").mkdir(parents=True)
        (mount / f"..{version}" / "rules.yaml").write_text(rules(version))
    (mount / "..data").symlink_to("..first")
    (mount / "rules.yaml").symlink_to("..data/rules.yaml")
    fleet.start_engine("--rules", mount)
    (mount / "..next").symlink_to("..second")
    (mount / "..next").rename(mount / "..data")
    wait_for(lambda: in_force(fleet)["names"][0] == "second")
    assert "first" not in in_force(fleet)["names"]


def test_metrics_count_notices_and_nodes(fleet):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    fleet.start_engine("--http", address)
    fleet.start_executor("a")
    fleet.decamp("notify", "custom.secret-project", "--node", "a", "--wait")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        return direct.open(f"http://{address}/metrics").read().decode()

    wait_for(lambda: 'decamp_nodes{state="ready"} 1.0' in scrape())
    # A turn is counted only after its outcomes have gone out.
    wait_for(lambda: 'decamp_notices_total{kind="custom"} 1.0' in scrape(), scrape)
    assert "secret" not in scrape()
