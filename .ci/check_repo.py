"""Fleets that write code, through each case of the merge queue, and through kills."""

import os
import random
import re
import shutil
import subprocess
import time
from contextlib import suppress

import pytest

import agora
from test_agora import BROKEN_LIB, LONG, SMALL_PROJECT, git_in, project, task, until, write_files

__all__ = ["project"]

MENDED_LIB = {"lib.sh": SMALL_PROJECT["lib.sh"]}


def with_test(project, script):
    """Adds a test of the owner's, in which $B is a directory that it shares with this one."""
    project.commit({"tests/more.sh": f"B='{project.boxes}'; {script}\n"})


def held_checks(project):
    """From now on, each check says that it has begun, and waits until this file is gone."""
    with_test(project, 'while [ -e "$B/hold" ]; do touch "$B/held"; sleep 0.05; done')
    return project.boxes / "hold"


def verdict(project, ref, accept, reason="So I say."):
    return project.call("owner", "verdict", room_id="lab", ref=ref, accept=accept, reason=reason)


def with_two_tasks_merged(project, second):
    """Returns the lead's turn, and one of bob's for the first task, which has been sent back."""
    project.start()
    project.turn("ann").plan(first="bob", second=("bob", "first"))
    project.turn("bob").finish({"first.txt": "1\n"})
    project.turn("bob").finish(second)
    lead = project.turn("ann")
    verdict(project, "first", False)
    return lead, project.turn("bob")


def files_changed(project, branch="agora/lab-1"):
    return project.git("diff", "--name-only", "master", branch).split()


def test_work_that_fails_or_conflicts_comes_back_with_its_edits_and_the_reason(project):
    project.configure(seats=("ann", "bob", "cat"))
    project.start()
    project.turn("ann").plan(first="bob", second="cat")
    bob, cat = project.turn("bob"), project.turn("cat")
    bob.finish({"names.txt": "bob\n"})
    until(lambda: project.status("first") == "done")
    cat.finish({"names.txt": "cat\n", "cat.txt": "kept\n"})
    cat = project.turn("cat")
    assert "conflicts" in cat.reason() and "names.txt" in cat.reason() and "<<<<<<<" in cat.prompt
    assert re.fullmatch("<<<<<<< .*\nbob\n=======\ncat\n>>>>>>> .*\n", cat.read("names.txt"))
    cat.finish({"more.txt": "The marks are still there.\n"})
    cat = project.turn("cat")
    assert "names.txt" in cat.reason()
    cat.finish({"names.txt": "bob\ncat\n"} | BROKEN_LIB)
    cat = project.turn(until(lambda: next(filter(project.has_turn, project.seats), None)))
    assert "3 is not doubled" in cat.reason() and cat.read("cat.txt") == "kept\n"
    cat.finish(MENDED_LIB)
    project.turn("ann").deliver()
    project.ends()
    assert project.commits() == ["bob: first", f"{cat.seat}: second"]
    assert project.show("names.txt") == "bob\ncat"


def test_a_cancelled_task_does_not_land_and_nor_does_any_on_the_owners_new_branch(project):
    hold = held_checks(project)
    project.start()
    project.turn("ann").plan(early="bob", doomed=("bob", "early"))
    project.turn("bob").finish({"early.txt": "early\n"})
    bob = project.turn("bob")
    project.git("switch", "-qc", "mine")
    mine = project.commit({"mine.txt": "mine\n"})
    hold.touch()
    bob.finish({"doomed.txt": "doomed\n"})
    until((project.boxes / "held").exists)
    project.call("owner", "claim", room_id="lab", name="doomed", status="cancelled")
    hold.unlink()
    project.turn("ann").deliver()
    project.ends()
    assert project.commits() == ["bob: early"] and project.git("rev-parse", "mine") == mine


def test_a_task_that_is_cancelled_after_its_merge_is_taken_out_again(project):
    lead, bob = with_two_tasks_merged(project, {"second.txt": "2\n"})
    lead.call("claim", name="first", status="cancelled")
    bob.end()
    lead.deliver()
    project.ends()
    assert files_changed(project) == ["second.txt"]


def test_a_task_that_is_cancelled_and_planned_anew_at_once_begins_without_its_old_work(project):
    lead, bob = with_two_tasks_merged(project, {"second.txt": "2\n"})
    lead.call("claim", name="first", status="cancelled")
    lead.plan(first="bob")
    bob.end()
    project.turn("bob").finish({"new.txt": "new\n"})
    project.turn("ann").deliver()
    project.ends()
    assert files_changed(project) == ["new.txt", "second.txt"]


def test_a_cancelled_task_that_cannot_be_taken_out_keeps_a_delivery_from_passing(project):
    lead, bob = with_two_tasks_merged(project, {"first.txt": "2\n"})
    lead.call("claim", name="first", status="cancelled")
    bob.end()
    lead.deliver()
    again = project.turn("ann")
    assert "have work in it" in again.reason() and "first" in again.reason()
    again.deliver()
    project.ends(3)


def test_a_task_that_the_owner_cancels_in_the_morning_is_not_in_what_is_then_accepted(project):
    project.start()
    project.turn("ann").plan(bad="bob")
    project.turn("bob").finish({"bad.txt": "bad\n"})
    project.turn("ann").deliver(BROKEN_LIB)
    project.turn("ann").deliver()
    project.ends(3)
    with agora.serve(project.data, port=0):
        verdict(project, "bad", False)
        project.call("owner", "claim", room_id="lab", name="bad", status="cancelled")
        verdict(project, "lab#1", True)
    project.start()
    project.ends()
    assert files_changed(project) == ["lib.sh"]


def test_a_delivery_waits_for_the_turn_of_a_task_that_the_owner_has_accepted(project):
    project.start()
    project.turn("ann").plan(job="bob")
    bob = project.turn("bob")
    bob.call("take")
    write_files(bob.tree, BROKEN_LIB)
    bob.call("claim", name="job", status="done")
    verdict(project, "job", True)
    project.turn("ann").deliver()
    time.sleep(2)  # in which it would have passed
    bob.end()
    assert "3 is not doubled" in project.turn("ann").reason()


@pytest.mark.parametrize("way", ["another seat", "a task's turn", "another commission's turn"])
def test_a_delivery_has_the_edits_of_the_turn_that_made_it(project, way):
    project.start()
    turn, job = project.turn("ann"), "lab#1"
    if way == "another seat":
        turn.call("send", text="Do it all.", reply_to=job, data={"asks": [{"to": "bob"}]})
        turn.end()
        turn = project.turn("bob")
    elif way == "a task's turn":
        turn.plan(job="ann")
        turn = project.turn("ann")
    else:
        turn.call("send", text="On it.", reply_to=job)
        job = project.call("owner", "send", room_id="lab", text="More.")["message_id"]
    turn.deliver({"feature.txt": "x\n"}, commission=job)

    def is_delivered():
        for seat in filter(project.has_turn, project.seats):  # woken for what was left
            project.turn(seat).end()
        return f"delivers {job}" in project.printed()

    until(is_delivered, 60)
    assert files_changed(project, f"agora/{job.replace('#', '-')}") == ["feature.txt"]


def test_only_the_files_that_the_check_makes_are_left_out_of_a_new_directory(project):
    with_test(project, "mkdir -p docs; date >'docs/report[1].txt'")
    project.git("branch", "agora/lab-1/notes")
    project.start()
    turn = project.turn("ann")
    write_files(turn.tree, {"docs/report[1].txt": "by a run of the tests\n"})
    turn.deliver({"docs/guide.md": "Read.\n"})
    assert "no work has them: docs/report[1].txt" in project.ends()
    assert files_changed(project, "agora/lab-1-2") == ["docs/guide.md"]


def test_no_stash_loses_an_earlier_turns_edits_and_no_pruning_fails_the_check(project):
    with_test(project, "git log >/dev/null")
    project.start()
    project.turn("ann").plan(job="bob")
    bob = project.turn("bob")
    bob.call("take")
    bob.end("echo work >names.txt")
    bob = project.turn("bob")
    git_in(bob.tree, "stash")
    project.fleet.terminate()
    project.fleet.wait()
    project.git("commit", "--amend", "-qm", "Reworded")
    project.git("reflog", "expire", "--expire=now", "--all")
    project.git("gc", "-q", "--prune=now")
    project.start()
    project.turn("bob").finish()
    project.turn("ann").deliver()
    project.ends()
    assert project.show("names.txt") == "work"


def test_a_redelivery_that_undoes_everything_moves_the_branch(project):
    project.start()
    project.turn("ann").deliver({"a.txt": "a\n"})
    project.ends()
    with agora.serve(project.data, port=0):
        verdict(project, "lab#1", False)
    project.start()
    project.turn("ann").deliver({"a.txt": None})
    assert "agora/lab-1 passed" in project.ends() and files_changed(project) == []


def test_work_that_comes_again_unchanged_is_halted_and_merged_if_the_owner_accepts_it(project):
    project.start(commission="")
    until(lambda: "YOUR COMMISSION" in project.printed())
    project.call("owner", "send", room_id="lab", text="Improve it.", data={"lead": "ann"})
    project.turn("ann").plan(passes="bob", fails=("bob", "passes"))
    project.turn("bob").finish({"a.txt": "a\n"})
    project.turn("bob").finish(BROKEN_LIB)
    project.turn("bob").finish(result="Seven is right.")
    until(lambda: project.status("fails") == "halted" and "Seven is right." in project.printed())
    verdict(project, "passes", False)
    project.turn("bob").finish(result="It was fine.")
    until(lambda: project.status("passes") == "halted")
    verdict(project, "passes", True)
    verdict(project, "fails", True)
    lead = project.turn("ann")
    assert lead.read("lib.sh") == BROKEN_LIB["lib.sh"]
    lead.deliver()
    project.turn("ann").deliver()
    until(lambda: "agora/lab-1-unchecked has NOT passed" in project.printed())
    verdict(project, "lab#1", True)
    until(lambda: "agora/lab-1 has NOT passed" in project.printed())
    assert project.commits() == ["bob: passes", "bob: fails"]
    (shown,) = agora._as_steward(project.data, "overview")["commissions"]
    assert "agora/lab-1 has NOT passed" in shown["report"]


def test_a_name_that_is_used_again_is_new_work_and_unprotected_tests_may_go(project):
    project.configure(protect="none")
    project.start()
    project.turn("ann").plan(job="bob")
    project.turn("bob").finish({"first.txt": "1\n"})
    lead = project.turn("ann")
    lead.call("claim", name="job", status="active", next_step="More.", hand_to="bob")
    lead.end()
    project.turn("bob").finish(BROKEN_LIB | {"tests/double.sh": None})
    project.turn("ann").deliver()
    project.ends()
    assert project.commits() == ["bob: job", "bob: job"] and "echo 7" in project.show("lib.sh")


def test_the_owner_is_told_of_a_flaky_check(project):
    with_test(project, '! rm "$B/flake" 2>/dev/null')
    project.start()
    lead = project.turn("ann")
    (project.boxes / "flake").touch()
    lead.deliver({"a.txt": "a\n"})
    project.turn("ann").deliver()
    assert "The check is flaky" in project.ends() and project.show("a.txt") == "a"


def test_making_the_check_pass_can_be_the_job(project):
    project.commit(BROKEN_LIB)
    project.start("--expect-failure")
    project.turn("ann").plan(part="bob", mend=("bob", "part"), later=("bob", "mend"))
    project.turn("bob").finish({"part.txt": "Not yet.\n"})
    project.turn("bob").finish(MENDED_LIB)
    project.turn("bob").finish(BROKEN_LIB)
    bob = project.turn("bob")
    assert "3 is not doubled" in bob.reason()
    bob.finish(MENDED_LIB | {"later.txt": "later\n"})
    project.turn("ann").deliver()
    project.ends()
    assert project.commits() == ["bob: part", "bob: mend", "bob: later"]


def test_a_check_that_cannot_be_run_blames_the_work_only_if_it_ran_before(project):
    with_test(project, '[ ! -e "$B/gone" ] || exit 127')
    project.start()
    project.turn("ann").plan(job="bob")
    project.turn("bob").finish({"tests/new.sh": "no-such-tool\n"})
    bob = project.turn("bob")
    assert "no-such-tool" in bob.reason()
    (project.boxes / "gone").touch()
    bob.finish({"tests/new.sh": "true\n"})
    assert "cannot be run" in project.ends(3) and not project.has_turn("bob")
    (project.boxes / "gone").unlink()
    project.start()
    project.turn("ann").deliver()
    project.ends()
    assert project.commits() == ["bob: job"]


def test_a_review_needs_no_check_and_an_answer_no_branch(project):
    with_test(project, 'echo "$AGORA_TASK$AGORA_COMMISSION" >>"$B/runs"')
    project.start()
    project.turn("ann").plan(review="bob")
    project.turn("bob").finish(result="It is sound.")
    project.turn("ann").deliver(text="Nothing needs to change.")
    assert "there is no branch" in project.ends() and project.branches() == ["master"]
    assert (project.boxes / "runs").read_text().split() == ["lab#1"]


def test_setup_runs_in_each_tree_and_only_a_delivery_is_checked_from_nothing(project):
    project.commit({"setup.sh": "mkdir -p deps; echo dep >deps/dep; echo x >>names.txt\n"})
    with_test(project, 'cat deps/dep && { ls *.cache >>"$B/kept"; touch "$AGORA_TASK.cache"; }')
    project.configure(setup="sh setup.sh")
    project.start()
    project.turn("ann").plan(first="bob", second=("bob", "first"))
    bob = project.turn("bob")
    assert bob.read("deps/dep") == "dep\n"
    bob.finish({"a.txt": "a\n"})
    project.turn("bob").finish({"b.txt": "b\n"})
    project.turn("ann").deliver()
    project.ends()
    assert (project.boxes / "kept").read_text() == "first.cache\n"
    assert files_changed(project) == ["a.txt", "b.txt"]


def test_a_turn_edits_for_one_task_and_an_heir_finds_its_edits(project):
    project.start()
    project.turn("ann").plan(first="bob", second="bob", third=("ann", "first", "second"))
    bob = project.turn("bob")
    assert bob.call("take")["name"] == "first"
    write_files(bob.tree, {"half.txt": "half\n"})
    bob.call("claim", name="first", hand_to="ann")
    assert "end your turn" in str(bob.call("take")).lower()
    with pytest.raises(agora.Refusal):
        bob.call("claim", name="second", status="done")
    bob.end()
    bob = project.turn("bob")
    assert not (bob.tree / "half.txt").exists()
    assert "in-pack: 0" in git_in(bob.tree, "count-objects", "-v")  # it borrows all the owner's
    bob.finish({"second.txt": "2\n"})
    ann = project.turn("ann")
    assert ann.read("half.txt") == "half\n"
    ann.finish()
    project.turn("ann").finish()
    lead = project.turn("ann")
    for script in "echo idle >idle.txt", "":
        project.call("owner", "ring", fellow_id="bob")
        bob = project.turn("bob")
        bob.end(script)
    assert "are not used" in bob.prompt
    showing = re.search("git --git-dir .*", project.printed())[0]
    assert "+idle" in subprocess.check_output(showing, shell=True, text=True)
    lead.deliver()
    project.ends()
    assert files_changed(project) == ["half.txt", "second.txt"]


def test_nothing_in_a_tree_or_the_owners_settings_is_run_by_the_fleets_git(project):
    ran = project.boxes / "ran"
    write_files(project.folder, {"hooks/reference-transaction": f"#!/bin/sh\necho >>'{ran}'\n"})
    (hook := project.folder / "hooks/reference-transaction").chmod(0o700)
    settings = f"[core]\nfsmonitor = {hook}\nhooksPath = {hook.parent}\nautocrlf = true\n"
    settings += f'[filter "x"]\nclean = {hook}\n[commit]\ngpgSign = true\n[gpg]\nprogram = {hook}\n'
    write_files(project.folder, {"home/.gitconfig": settings, "home/.config/git/ignore": "*.swp"})
    project.environment |= {"HOME": str(project.folder / "home"), "GIT_DIR": "/nowhere"}
    project.environment.pop("XDG_CONFIG_HOME", None)
    before = project.checkout_state()
    project.start()
    project.turn("ann").plan(first="bob", second=("bob", "first"))
    bob = project.turn("bob")
    git_in(bob.tree, "clone", "-q", ".", "inner")
    (bob.tree / "out").symlink_to(project.repo)
    files = {".git/config": settings, "inner/.git/config": settings, "a.swp": ""}
    bob.finish(files | {".gitattributes": "* filter=x\n", "dos.txt": "line\r\n"})
    bob = project.turn("bob")
    (bob.tree / "out").unlink()
    bob.finish({"out/lib.sh": "elsewhere\n"}, f"rm -rf .git; ln -s '{project.repo}/.git' .git")
    lead = project.turn("ann")
    if not agora._why_no_fence():
        lead.call("send", room_id="lab", text="Done.", data={"answers": ["lab#1"]})
        lead.end(f"ls .. >'{project.boxes}/seen'; touch '{project.repo}/tests/new.sh'; true")
        until((project.boxes / "seen").exists)
    else:
        lead.deliver()
    project.ends()
    assert not ran.exists() and project.checkout_state() == before
    assert agora._why_no_fence() or (project.boxes / "seen").read_text().split() == ["seat-ann"]
    assert project.show("inner/names.txt") == "nobody" and project.show("out/lib.sh") == "elsewhere"
    assert project.git("cat-file", "-s", "agora/lab-1:dos.txt") == "6"
    assert "a.swp" not in project.git("ls-tree", "agora/lab-1")


def test_a_tree_that_is_too_large_is_sent_back_and_trees_may_be_deleted(project):
    project.start()
    project.turn("ann").plan(job="bob")
    project.turn("bob").finish({"a.txt": "a\n"}, "head -c 60000000 /dev/zero >core; chmod -R a-w .")
    bob = project.turn("bob")
    assert "core: 60,000,000 bytes" in bob.reason()
    write_files(bob.tree, {"core": None})
    project.fleet.terminate()
    project.fleet.wait(30)
    subprocess.run(["rm", "-rf", project.folder / "cache"], check=True)
    project.start()
    project.turn("bob").finish()
    project.turn("ann").deliver()
    project.ends()
    assert project.git("diff", "--name-only", "master", "agora/lab-1") == "a.txt"


def test_a_branch_moves_only_while_it_is_the_fleets_and_a_later_commission_starts_anew(project):
    def correct_and_deliver(number):
        note = project.call("owner", "send", room_id="lab", text="More.", reply_to="lab#1")
        lead = project.turn("ann")
        write_files(lead.tree, {"n.txt": f"{number}\n"})
        answers = {"answers": ["lab#1"], "consumes": [note["message_id"]]}
        lead.call("send", room_id="lab", text="Done.", data=answers)
        lead.end()
        until(lambda: project.printed().count("To see it") == number)

    project.start("--commission", "Improve it.", commission="")
    project.turn("ann").deliver({"n.txt": "1\n"})
    until(lambda: "To see it" in project.printed())
    correct_and_deliver(2)
    assert project.show("n.txt") == "2"
    project.git("switch", "-q", "agora/lab-1")
    correct_and_deliver(3)
    project.git("switch", "-q", "agora/lab-1-2")
    project.commit(BROKEN_LIB)
    project.git("switch", "-q", "--detach")
    project.git("branch", "-f", "agora/lab-1", "HEAD")
    correct_and_deliver(4)
    assert [project.show("n.txt", f"agora/lab-1{end}") for end in ("-2", "-3")] == ["3", "4"]
    project.call("owner", "send", room_id="lab", text="Again.", data={"lead": "ann"})
    until(lambda: "is refused" in project.printed() and "3 is not doubled" in project.printed())
    assert not project.has_turn("ann")


def test_work_whose_tree_was_deleted_before_it_was_recorded_is_not_taken_for_done(project):
    project.start()
    project.turn("ann").plan(job="bob")
    bob = project.turn("bob")
    bob.call("take")
    write_files(bob.tree, {"a.txt": "a\n"})
    bob.call("claim", name="job", status="done")
    project.fleet.kill()
    project.fleet.wait()
    shutil.rmtree(bob.tree)
    project.start()
    assert "edits are not in it" in project.turn("bob").reason()


@pytest.mark.parametrize("kind", ["shallow clone", "worktree", "sha256"])
def test_any_kind_of_checkout_and_any_name_of_a_file_will_do(project, kind):
    other = project.folder / "other"
    project.commit({"later.txt": "later\n"})
    if kind == "sha256":
        shutil.copytree(project.repo, other, ignore=shutil.ignore_patterns(".git"))
        for words in ["init", "--object-format=sha256"], ["add", "."], ["commit", "-m", "Begin"]:
            git_in(other, *words)
    elif kind == "worktree":
        project.git("worktree", "add", "-q", "--detach", other)
    else:
        project.git("clone", "-q", "--depth=1", project.repo.as_uri(), other)
    git_in(other, "branch", "agora")  # which leaves no room for agora/lab-1
    project.configure(repo="../other")
    project.start()
    lead = project.turn("ann")
    assert git_in(lead.tree, "log", "--oneline") and not git_in(lead.tree, "status", "--short")
    names = ["-rf", "tests/a\tb\n\x1b[2J", os.fsdecode(b"tests/caf\xe9"), ":(top)*"]
    lead.deliver(dict.fromkeys(names, "x\n"))
    git_in(other, "commit", "--amend", "-qm", "The start is on no branch now")
    assert "\x1b" not in project.ends()
    assert "4 files changed" in git_in(other, "diff", "--shortstat", "HEAD", "agora-lab-1")


class KilledCrew:
    """Seats that do whatever is theirs. A task's file is written in one turn and finished in the
    next, so one that was lost would be missed; and some tasks break the test at first."""

    def __init__(self, project, chance):
        self.project = project
        self.chance = chance
        self.names = [f"job{number}" for number in range(6)]
        self.written = set()  # the tasks whose file a turn has written

    def play(self, turn):
        rows = [row for row in turn.owed["claims"] + turn.owed["ready"] if "settle" in row]
        if rows and "for one task" in turn.prompt:
            self.work(turn, rows[0]["id"])
        elif turn.seat == "ann" and not turn.call("rows", prefix="claim:")["rows"]:
            turn.call("plan", tasks=[task(name) for name in self.names])
        elif any("settle" in row for row in turn.owed["commissions"]):
            turn.call("send", room_id="lab", text="All done.", data={"answers": ["lab#1"]})

    def work(self, turn, name):
        taken = turn.call("take")
        if taken.get("name", name) != name or "end your turn" in str(taken).lower():
            return
        if name not in self.written:
            write_files(
                turn.tree, {name: "1\n"} | (BROKEN_LIB if self.chance.random() < 0.3 else {})
            )
            self.written.add(name)
            return
        assert turn.read(name) == "1\n"
        if name == self.names[-1]:
            self.project.call("owner", "claim", room_id="lab", name=name, status="cancelled")
            return
        write_files(turn.tree, MENDED_LIB if taken.get("verdicts") else {})
        turn.call("claim", name=name, status="done", result="Written.")

    def run_for(self, turns):
        """Says whether the fleet ended by itself before it had given so many turns."""
        project = self.project
        for _ in range(turns):
            until(
                lambda: (
                    project.fleet.poll() is not None or any(map(project.has_turn, project.seats))
                ),
                90,
            )
            if project.fleet.poll() is not None:
                return True
            turn = project.turn(next(filter(project.has_turn, project.seats)))
            with suppress(agora.Refusal):
                self.play(turn)
            turn.end()
        return False


@pytest.mark.parametrize("seed", range(20 if LONG else 1))
def test_through_kills_the_branch_has_every_done_task_once_and_no_other(project, seed):
    chance = random.Random(seed)
    with_test(project, 'git rev-parse HEAD >"$B/checked"')
    project.configure(seats=("ann", "bob", "cat"))
    before = project.checkout_state()
    crew = KilledCrew(project, chance)
    project.start()
    while not crew.run_for(chance.randint(1, 4)):
        time.sleep(chance.random() * 0.5)
        project.fleet.kill()
        project.fleet.wait()
        for name in "config", "task_check.index", "seat-bob.index":  # as if git were killed too
            (project.data / f"repo.git/{name}.lock").touch()
        project.start()
    assert "agora/lab-1 passed" in project.ends()
    assert sorted(line.split()[1] for line in project.commits()) == crew.names[:-1]
    assert files_changed(project) == crew.names[:-1]
    assert (project.boxes / "checked").read_text().strip() == project.git(
        "rev-parse", "agora/lab-1"
    )
    assert project.checkout_state() == before
