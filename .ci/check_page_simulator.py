"""At moments of seeded simulator runs, the owner page agrees with the hub's replies."""

from collections import Counter
from contextlib import closing

from page_owner import owner, tab

import test_agora
from test_agora import SimulatedFleet, World

__all__ = ["owner", "tab"]

SEEDS = range(1, 13)  # as many of them as it takes to see all of these
WANTED = {"active", "waiting", "checking", "delivered", "silent", "waits_for", "sent_back"}
STEPS_BETWEEN_LOOKS = 4
LABELS = {
    "checking": "awaits a verdict",
    "expired": "lease ended",
    "offline": "not polling",
    "silent": "silent past a deadline",
}
# Has the page read a view anew, and returns what it says of each thing there.
LOOK = """async view => {
  history.replaceState(null, "", `#${view}`);
  state.shown = null;
  while (!state.shown) await refresh();
  const texts = (node, selector) => [...node.querySelectorAll(selector)].map(n => n.textContent);
  return [...document.querySelectorAll("article")].map(node => ({
    key: node.dataset.key,
    list: node.parentNode.dataset.key,
    chips: texts(node, ".chip"),
    bold: texts(node, "b"),
    quotes: texts(node, "blockquote"),
    text: node.textContent,
  }));
}"""


class ServedWorld(World):
    """The browser reaches it over sockets. The seats call at its gate, which is faster."""

    def __init__(self, *arguments, **limits):
        super().__init__(*arguments, served=True, **limits)

    def call(self, *arguments):
        self.served = False
        try:
            return super().call(*arguments)
        finally:
            self.served = True


class WatchedFleet(SimulatedFleet):
    def __init__(self, data, seed, owner):
        super().__init__(data, seed)
        self.owner = owner
        self.moments = 0
        self.seen = Counter()
        owner.visit(self.w)

    def step(self):
        super().step()
        self.moments += 1
        if self.moments % STEPS_BETWEEN_LOOKS == 0:
            self.compare()

    def compare(self):
        overview = self.w.steward.overview()
        now = self.owner.page.evaluate(LOOK, "now")
        assert len(listed(now, "Needs you")) == len(overview["attention"])
        compare_seats(listed(now, "Seats"), overview["seats"])
        compare_commissions(listed(now, "Commissions"), overview["commissions"])
        work = self.owner.page.evaluate(LOOK, "work")
        for column, tasks in self.w.steward.digest()["board"].items():
            compare_tasks(listed(work, column), tasks)
            self.seen.update(name for task in tasks for name in task)
            self.seen.update(task["status"] for task in tasks)
        self.seen.update(each["status"] for each in overview["commissions"])
        self.seen.update(seat["state"] for seat in overview["seats"])


def listed(articles, title):
    return [article for article in articles if article["list"] == title]


def compare_seats(lines, seats):
    for line, seat in zip(lines, seats, strict=True):
        assert line["key"] == seat["fellow_id"]
        assert line["chips"] == [LABELS.get(seat["state"], seat["state"])]
        assert all(name in line["text"] for name in seat.get("working_on", ()))


def compare_commissions(items, commissions):
    for item, commission in zip(items, commissions, strict=True):
        assert item["key"] == commission["message_id"]
        assert ("delivered" in item["chips"]) == (commission["status"] == "delivered")
        if total := sum(n for name, n in commission["tasks"].items() if name != "cancelled"):
            assert f"{commission['tasks']['done']} of {total} task" in item["text"]
        if delivery := commission.get("delivery"):
            assert f"{delivery['sender']} handed in" in item["text"]
            assert item["quotes"][0] == delivery["text"]
        compare_verdict(item, commission)


def compare_tasks(cards, tasks):
    for card, task in zip(cards, tasks, strict=True):
        assert card["text"].startswith(task["name"])
        assert card["bold"] == ([task["owner"]] if task["owner"] else [])
        assert (LABELS["checking"] in card["chips"]) == (task["status"] == "checking")
        assert all(cause in card["text"] for cause in task.get("waits_for", ()))
        compare_verdict(card, task)


def compare_verdict(article, work):
    *_, last = {}, *work.get("verdicts", ())
    is_refusal = {"sent back", "sent back before"}.intersection(article["chips"])
    assert ("accepted" in article["chips"]) == (last.get("accept") is True)
    assert bool(is_refusal) == (last.get("accept") is False)
    assert not last or last["reason"] in article["quotes"]


def test_the_page_agrees_with_the_hub_on_each_task_seat_and_commission(
    owner, tmp_path, monkeypatch
):
    monkeypatch.setattr(test_agora, "World", ServedWorld)
    seen = Counter()
    for seed in SEEDS:
        fleet = WatchedFleet(tmp_path / f"seed-{seed}" / "data", seed, owner)
        with closing(fleet.w):
            fleet.run()
            fleet.compare()
        seen += fleet.seen
        if WANTED <= seen.keys():
            break
    assert WANTED - seen.keys() == set()
