"""What a server believes when several servers know something about one node."""

from pqslice.controller.protocol.report import Report
from pqslice.controller.server.health.presences import NodePresence, Presences


def connected(since, applied=5):
    return NodePresence(Report(version="1", applied_revision=applied), since=since, is_up_to_date=True)


def ended(since, reason="moved"):
    return NodePresence(None, disconnect_reason=reason, since=since)


def test_the_newest_live_connection_counts_and_then_the_newest_ending():
    presences = Presences()
    presences.set("a", connected(since=1), "one")
    presences.set("a", connected(since=2), "two")
    assert presences.server_of("a") == "two"
    presences.set("a", ended(since=3), "two")
    assert presences.server_of("a") == "one"
    presences.set("a", ended(since=4, reason="reset"), "one")
    assert (presences.server_of("a"), presences["a"].disconnect_reason) == (None, "reset")


def test_only_the_nodes_own_server_vouches_for_a_revision():
    presences = Presences()
    presences.set("a", connected(since=1), "one")
    presences.set_checked_revision(9, "two")
    assert presences.applied_revision("a") == 5
    presences.set_checked_revision(7, "one")
    assert presences.applied_revision("a") == 7


def test_a_node_that_has_left_in_good_order_counts_until_there_is_later_news_of_it():
    presences = Presences()
    presences.set("a", ended(since=1), "two")
    presences.set("a", connected(since=2))
    presences.set_checked_revision(7)
    left_at = presences.expect_reconnection("a").since
    presences.set_checked_revision(9)
    assert (presences.applied_revision("a"), presences.server_of("a")) == (7, None)

    presences.set("a", connected(since=left_at - 3, applied=9), "two")
    assert (presences.applied_revision("a"), presences.server_of("a")) == (9, "two")
    presences.set("a", ended(since=left_at + 1, reason="reset"), "two")
    assert presences["a"].disconnect_reason == "reset"


def test_a_lost_servers_nodes_keep_their_last_report_for_a_while_but_gain_no_revision():
    presences = Presences()
    for node in "ab":
        presences.set(node, connected(since=1), "one")
        presences.set(node, ended(since=2), "two")
    presences.set_checked_revision(7, "one")
    kept = presences.lose_server("one")
    presences.set_checked_revision(9, "one")  # the server is back, without its nodes
    assert [presences.applied_revision(node) for node in "ab"] == [7, 7]

    presences.set("a", connected(since=3, applied=9), "two")
    presences.give_up(kept, "lost")
    assert [presences.applied_revision(node) for node in "ab"] == [9, 0]
    assert presences["b"].disconnect_reason == "lost"
