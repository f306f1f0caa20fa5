"""At moments of seeded simulator runs, the owner page agrees with the hub's replies."""

from collections import Counter
from contextlib import closing

import pytest
from page_owner import owner, playwright, tab

import test_agora
from test_agora import SimulatedFleet, World

__all__ = ["owner", "playwright", "tab"]

SEEDS = 1, 3, 4
STEPS_BETWEEN_LOOKS = 4
LABELS = {
    "open": "nobody has it",
    "checking": "awaits a verdict",
    "halted": "sent back too often",
    "expired": "lease ended",
    "offline": "not polling",
}
# Has the page read a view anew and open its lists, then returns what it says of each thing there.
LOOK = """async view => {
  history.replaceState(null, "", `#${view}`);
  state.shown = null;
  await refresh();
  for (const button of document.querySelectorAll("button")) {
    if (button.textContent.endsWith(" more")) button.click();
  }
  const texts = (node, selector) => [...node.querySelectorAll(selector)].map(n => n.textContent);
  return [...document.querySelectorAll("article")].map(node => ({
    key: node.dataset.key,
    list: node.parentNode.dataset.key,
    heading: node.parentNode.firstChild.textContent,
    chips: texts(node, ".chip"),
    bold: texts(node, "b"),
    quotes: texts(node, "blockquote"),
    text: node.textContent,
  }));
}"""


@pytest.fixture(scope="module")
def browser_name():
    return "chromium"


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
        self.steps = 0
        self.seen = Counter()
        owner.visit(self.w)

    def query(self, sql, *values):
        with self.w.hub.lock:  # the page's calls use the same connection
            return super().query(sql, *values)

    def step(self):
        super().step()
        self.steps += 1
        if self.steps % STEPS_BETWEEN_LOOKS == 0:
            self.compare()

    def judge(self):
        """Finished work is gone by the end of a step, so it is looked at first."""
        if self.query("SELECT 1 FROM work WHERE state = 'checking'") and self.seen["checking"] < 4:
            self.compare()
        return super().judge()

    def compare(self):
        overview = self.w.steward.overview()
        now = self.owner.page.evaluate(LOOK, "now")
        assert len(listed(now, "Needs you")) == len(overview["attention"])
        compare_seats(listed(now, "Seats"), overview["seats"])
        compare_commissions(listed(now, "Commissions"), overview["commissions"])
        board = self.w.steward.digest()["board"]
        work = self.owner.page.evaluate(LOOK, "work")
        compare_tasks([card for card in work if card["list"] in (*board, "cancelled")], board)
        tasks = [task for tasks in board.values() for task in tasks]
        things = *overview["seats"], *overview["commissions"], *tasks
        self.seen.update({thing["state"] for thing in things})
        self.seen.update(name for task in tasks for name in task if task[name])


def listed(articles, title):
    return [article for article in articles if article["list"] == title]


def compare_seats(lines, seats):
    said = [(line["key"], line["chips"]) for line in lines]
    assert said == [
        (seat["fellow_id"], [LABELS.get(seat["state"], seat["state"])]) for seat in seats
    ]
    for line, seat in zip(lines, seats, strict=True):
        assert all(name in line["text"] for name in seat["working_on"])


def compare_commissions(items, commissions):
    labels = LABELS | {"held": "under way", "waiting": "under way"}
    assert [item["key"] for item in items] == [each["thread_id"] for each in commissions]
    for item, commission in zip(items, commissions, strict=True):
        holder, tasks, delivery = (commission[name] for name in ("holder", "tasks", "delivery"))
        assert item["chips"][0] == labels.get(commission["state"], commission["state"])
        assert (f"with {holder}" in item["text"]) if holder else ("with " not in item["text"])
        if total := sum(tasks.values()):
            assert f"{tasks['done']} of {total} task" in item["text"]
        if delivery:
            assert f"{delivery['sender']} handed in" in item["text"]
            assert item["quotes"][0] == delivery["text"]
        compare_verdict(item, commission)


def column_of(task):
    if task["status"] in ("done", "cancelled"):
        return task["status"]
    if task["status"] in ("active", "parked", "checking"):
        return "under_way"
    is_blocked = task.get("waits_for") or task.get("paths_held_by") or task["status"] == "halted"
    return "waiting" if is_blocked else "ready"


def compare_tasks(cards, board):
    tasks = {task["name"]: task for tasks in board.values() for task in tasks}
    said = sorted((card["key"], card["list"]) for card in cards)
    assert said == sorted((name, column_of(task)) for name, task in tasks.items())
    for card in cards:
        task = tasks[card["key"]]
        assert card["heading"].endswith(f" {len(listed(cards, card['list']))}")
        assert card["bold"] == ([task["owner"]] if task["owner"] else [])
        assert (LABELS["checking"] in card["chips"]) == (task["status"] == "checking")
        for cause in *task.get("waits_for", ()), *task.get("paths_held_by", ()):
            assert cause.removeprefix("claim:") in card["text"]
        compare_verdict(card, task)


def compare_verdict(article, work):
    last = work["verdicts"][-1] if work["verdicts"] else {}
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
    wanted = "held waiting open checking delivered silent waits_for paths_held_by sent_back"
    assert [word for word in wanted.split() if not seen[word]] == []
