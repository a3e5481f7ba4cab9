"""Grammars are compiled beside the steps: once, in fair order, and only for those who will soon run."""

from candelabra.comm.messages import Constraint, Sampling
from tests.runtime.test_fairness import ENDLESS, KEYS, Load, replied


def following(grammar):
    return Sampling(constraint=Constraint(grammar=grammar))


def compile_all(scheduler):
    orders = []
    while order := scheduler.next_grammar():
        orders.append(order)
        scheduler.grammars.finish_order()
    return orders


def test_steps_go_on_while_a_grammar_compiles_once_for_all_choices():
    load = Load()
    stream, choices = load.ask(20, ENDLESS), load.ask(20, n=16, key=KEYS[1], sampling=following("a"))
    assert load.scheduler.next_grammar().key.grammar == "a"
    load.step(10)
    assert replied(stream) == 10 and not any(seq.is_running for seq in choices)
    assert [load.steps_to_first_token(load.ask(20, key=key)) for key in KEYS] == [1, 1, 1]

    load.scheduler.grammars.finish_order()
    load.steps_until(lambda: all(seq.is_finished for seq in choices), most=10)
    assert load.steps_to_first_token(load.ask(20, sampling=following("a"))) == 1
    assert load.scheduler.next_grammar() is None


def test_owners_share_no_grammar():
    load = Load()
    for owner in b"a", b"b", b"a":
        load.ask(5, owner=owner, sampling=following("same"))
    assert [order.key.owner for order in compile_all(load.scheduler)] == [b"a", b"b"]


def test_a_batch_of_grammars_holds_up_no_other_key_and_takes_little_memory():
    load, held = Load(rows=4), set()
    batch = [load.ask(5, sampling=following(str(number))) for number in range(200)]
    load.ask(5, key=KEYS[1], sampling=following("chat"))
    orders = compile_all(load.scheduler)
    assert [order.key.grammar for order in orders] == ["0", "chat", "1", "2"]
    while not batch[-1].is_finished:
        for order in orders:
            held = held - {order.forget} | {order.key}
        assert len(held) <= 8
        load.step()
        assert all(seq.grammar in held for seq in load.scheduler.running)
        orders = compile_all(load.scheduler)
    assert load.steps < 110  # two at the most for each four


def test_a_grammar_that_ends_the_ranks_fails_its_own_request_alone():
    load = Load()
    scheduler, stream = load.scheduler, load.ask(20, ENDLESS)
    load.step(3)
    poison = load.ask(5, key=KEYS[1], sampling=following("poison"))
    guilty, faults = [], 0
    while not guilty:
        load.queue_steps()
        if scheduler.next_grammar() or poison.is_running:
            guilty, faults = scheduler.rewind(), faults + 1
            scheduler.resize(scheduler.capacity)
            load.forget_steps()
        else:
            load.step()
    assert (guilty, faults) == ([poison], 3) and not stream.is_finished
