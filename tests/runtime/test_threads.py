import threading

from pipeline.runtime.threads import thread_per_core


def test_closing_a_generator_does_not_wait_for_its_workers():
    release = threading.Event()

    def work():
        with thread_per_core() as pool:
            yield pool.submit(release.wait, 30)

    generator = work()
    future = next(generator)
    while not future.running():
        release.wait(0.01)
    generator.close()
    assert not future.done()
    release.set()
