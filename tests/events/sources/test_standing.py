from decamp.events.notices import Notice
from decamp.events.sources.active_notices import ActiveNotices
from decamp.events.sources.decoding import withdrawal
from decamp.events.values import as_datetime

DAY = 86400


def notice(id, due=None):
    return Notice(kind="node.maintenance", node="a", id=id, deadline=due and as_datetime(due))


def said(notices):
    return [("-" if each.kind == "notice.cancel" else "+") + each.id for each in notices]


def restarted(active):
    return ActiveNotices.model_validate_json(active.model_dump_json())


def test_only_changes_are_sent_and_a_successor_goes_before_the_withdrawal():
    active = ActiveNotices()
    assert said(active.update("t", [notice("x")], 0)) == ["+x"]
    assert said(active.update("t", [notice("x")], 1)) == []
    assert said(active.update("other", [], 1)) == []
    assert said(active.update("t", [notice("y")], 2)) == ["+y", "-x"]


def test_a_partial_reading_withdraws_only_what_it_says_is_over():
    active = ActiveNotices()
    active.update("t", [notice("x"), notice("y")], 0)
    assert said(active.update("t", [withdrawal(notice("y"))], 1, complete=False)) == ["-y"]


def test_a_cancellation_repeated_by_every_poll_is_sent_once():
    active, cancelled = ActiveNotices(), [withdrawal(notice("x"))]
    assert [said(active.update("t", cancelled, now)) for now in (0, 1)] == [["-x"], []]


def test_an_event_that_comes_again_gets_a_new_id_and_is_withdrawn_by_it():
    active = ActiveNotices()
    active.update("t", [notice("x")], 0)
    active.update("t", [], 1)
    active = restarted(active)
    [again] = active.update("t", [notice("x")], 2)
    assert again.id != "x"
    assert said(restarted(active).update("t", [], 3)) == [f"-{again.id}"]


def test_the_first_deadline_seen_outlasts_a_restart_and_only_an_earlier_one_is_news():
    active = ActiveNotices()
    active.update("t", [notice("x", 3600)], 0)
    active = restarted(active)
    assert active.update("t", [notice("x", 4000)], 400) == [notice("x", 3600)]
    assert active.update("t", [notice("x", 4001)], 401) == []
    assert active.update("t", [notice("x", 402)], 402) == [notice("x", 402)]


def test_a_reboot_that_is_still_listed_afterwards_is_not_announced_again():
    active = ActiveNotices()
    active.update("t", [notice("x", 100)], 0)
    assert restarted(active).update("t", [notice("x", 100)], 200) == []


def test_an_overtaken_word_is_told_from_the_newest():
    active = ActiveNotices()
    assert [active.is_newest("t", at) for at in (5, 3, 5, 7)] == [True, False, True, True]


def test_what_is_long_over_is_forgotten_but_not_a_date_ahead():
    active = ActiveNotices()
    for topic, due in (("near", DAY), ("far", 90 * DAY), ("ended", None)):
        active.is_newest(topic, 0)
        active.update(topic, [notice(topic, due)], 0)
    active.update("ended", [], 0)
    active.prune(60 * DAY)
    assert (list(active.topics), list(active.versions), active.withdrawn) == (
        ["far"],
        ["far"],
        {},
    )
