"""Fills a test hub with a fleet's afternoon, for the owner page's checks."""

import random

SEATS = "ada ben cleo dev eli fay gus hana ivo jun kai lea max nia oto".split()
STEPS = {
    "read": "Read the sources on {}, and note what they disagree on.",
    "draft": "Draft the section on {} from the notes.",
    "check": "Check every figure on {} against its source.",
    "edit": "Cut the section on {} to a page.",
}
TOPICS = "tides storage turbines cables permits costs wildlife grid ports jobs".split()
REPORT = "# Tidal power\n\n## Summary\nThe strait can supply {} homes.\n\n## Costs\nTo come.\n"
# Each view's address, and words that it shows of this hub.
VIEWS = {
    "now": "of $60.00",
    "work": "waits for",
    "timeline": "Longest stall",
    "talk": "audience fay hana",
    "files": "Supply is 48,500 homes",
    "files?path=report.md&version=3&from=1": "The strait can supply 40,000 homes.",
    "seats": "overloaded",
    "review": "Rude, and no help.",
}


def lay_out(world, task_count):
    """A commission, and a plan for it in chains of four."""
    brief = "Write a report on tidal power in the strait, with costs and risks, by this evening."
    commission = world.boss.say(brief)["message_id"]
    world.ada.say("I will plan it.", reply_to=commission)
    tasks = []
    for chain in range(task_count // len(STEPS)):
        topic = TOPICS[chain % len(TOPICS)]
        after = []
        for step, words in STEPS.items():
            name = f"{step}-{topic}-{chain // len(TOPICS) + 1}"
            tasks.append({"name": name, "next_step": words.format(topic), "after": after})
            after = [name]
    world.ada.plan(tasks=tasks)
    world.boss.phase(track="report", current="draft", next="review", steward="ada")


def work(world, minutes):
    """Seats take and finish tasks at their own pace. One dies at once, and its task passes on."""
    chance = random.Random(1)
    held = {}
    for minute in range(minutes):
        for name in SEATS:
            seat = world.seats[name]
            if name == "gus" and name in held:
                continue
            if name not in held and chance.random() < 0.6:
                if task := seat.take().get("name"):
                    held[name] = task
            elif name in held and chance.random() < 0.1:
                seat.claim(name=held.pop(name), status="done", result="Done; two sources differ.")
            elif name in held and minute % 5 == 4:
                seat.claim(name=held[name])
        world.wait(60, step=60)


def confer(world):
    """One of each thing that the views show."""
    for homes in "40,000", "52,000", "48,500":
        world.ben.put(REPORT.format(homes), "report.md", summary=f"Supply is {homes} homes")
    world.cleo.fix(name="cost-table", path="report.md", what="Add costs.", absent="To come.")
    world.ada.store(key="decision:currency", value="All costs are in euros.", expect_version=0)
    options = ["Barrage", "Free turbines"]
    vote = world.ada.vote_open(topic="Which design?", options=options, voters=SEATS[1:6])
    for name, choice in zip(SEATS[1:6], "21222", strict=True):
        world.seats[name].ballot(vote_id=vote["vote_id"], choice=choice)
    ask = world.dev.ask("eli", "Is the 2019 survey still the latest one?")
    world.wait(90)
    world.eli.say("No: there is one from last spring, with lower flows.", answers=[ask])
    world.fay.say("Can you check my sums?", asks=[{"to": "hana"}], private=True)
    world.cleo.ask("boss", "May we quote the operator's unpublished cost figures?")
    rude = world.ivo.say("Whoever wrote the summary cannot count.")["message_id"]
    world.ben.report(message_id=rude, reason="Rude, and no help.")
    world.jun.propose(message_ids=[ask.partition(".")[0]], note="Others will ask this too.")
    world.wait(120)


def report_spending(world):
    for number, name in enumerate(SEATS):
        seat = world.seats[name]
        seat.wake()
        seat.seat_status(
            activity="working" if number % 4 else "waiting",
            turns=12 + number,
            tokens=310_000 + 21_000 * number,
            cents=140 + 17 * number,
            budget={"cents": 500},
            fleet_budget={"cents": 6000, "turns": 600},
        )
    world.gus.seat_status(activity="failing", detail="The host exited with status 1: overloaded")


def fill(world, task_count=80, minutes=30):
    """The world's seats are SEATS and the operator boss."""
    lay_out(world, task_count)
    work(world, minutes)
    confer(world)
    report_spending(world)
