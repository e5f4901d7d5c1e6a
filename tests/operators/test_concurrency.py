from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from support.numerics import assert_identical
from support.processes import finish, start_python
from support.registry import each_operator, example

THREADS = 4


@each_operator
def test_one_operator_serves_several_threads(operator, place):
    jobs = [example(operator, (40 + 50 * i, 512), seed=i, **place) for i in range(THREADS)]
    shared, start = jobs[0][0], Barrier(THREADS)

    def work(first):
        start.wait()
        return {(first, i): shared(*jobs[i % THREADS][1]) for i in range(first, first + 2 * THREADS)}

    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(work, range(THREADS)))
    expected = [op(*inputs) for op, inputs in jobs]
    for each in results:
        for (_, i), result in each.items():
            assert_identical(result, expected[i % THREADS])


@pytest.mark.parametrize("host", [("cpu", "npu2"), ("sim", "npu1")], ids="-".join)
def test_operators_work_after_a_fork_even_in_the_middle_of_a_call(host):
    code = """
        import os, signal, sys, threading
        from iron.operators import OPERATORS

        place = {"backend": sys.argv[1], "target": sys.argv[2], "num_aie_columns": 2}
        ops = [operator(**operator.cases[0].options, **place) for operator in OPERATORS.values()]
        jobs = [(op, op.example((64, 1024), **op.cases[0].variant)) for op in ops]
        all_right = lambda: all(op.check(op(*inputs), *inputs).ok for op, inputs in jobs)
        assert all_right()

        done = threading.Event()
        def keep_busy():
            while not done.is_set():
                for op, inputs in jobs:
                    op(*inputs)
        busy = threading.Thread(target=keep_busy)
        busy.start()
        statuses = []
        for _ in range(3):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(not all_right())
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        busy.join()
        print(statuses, all_right())
    """
    assert finish(start_python(code, *host), timeout=240) == "[0, 0, 0] True"


def test_a_fork_while_another_thread_lays_out_a_weight():
    code = """
        import os, signal, threading
        from iron.operators import WeightOnlyMatmul
        from iron.operators.matmul.layout import Layout

        inside, half_bytes = threading.Event(), Layout.half_bytes  # which a cached property calls
        def stall(layout, slices):
            if threading.current_thread() is not threading.main_thread():
                inside.set()
                threading.Event().wait()
            return half_bytes(layout, slices)
        Layout.half_bytes = stall

        pack = lambda: WeightOnlyMatmul(backend="cpu").example((32, 128))
        threading.Thread(target=pack, daemon=True).start()
        assert inside.wait(30)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            pack()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert finish(start_python(code), timeout=60) == "0"
