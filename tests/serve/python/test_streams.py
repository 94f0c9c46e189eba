"""Responses that go through senders."""

from serve.python.hosting import DECOUPLED

from tensorkiln.serve.protocol import Status
from tensorkiln.serve.settings import Settings

COUNTING = """
    def execute(self, requests):
        def count(sender, x):
            await_file("go")
            for n in range(x[0]):
                sender.send(answer(n))
            sender.send(flags=FINAL)
        for request in requests:
            arguments = request.get_response_sender(), x_of(request)
            threading.Thread(target=count, args=arguments).start()
"""


def test_threads_send_after_execute_has_returned(host):
    model = host.add(COUNTING, DECOUPLED)
    counts = [0, 1, 3, 3000]
    streams = [host.send(count) for count in counts]
    host.wait_until(lambda: model.source.statistics.batches.get(1, [0])[0] == len(counts))
    host.file("go").touch()
    for count, stream in zip(counts, streams, strict=True):
        assert stream.values() == [[n] for n in range(count)]
        assert stream.result().outputs is None


def test_open_streams_are_limited(host):
    host.settings = Settings(max_queue=2)
    model = host.add(COUNTING, DECOUPLED)
    streams = []
    for count in (1, 2, 2, 2):  # two are open, and two wait
        streams.append(host.send(1))
        host.wait_until(lambda n=count: model.source.statistics.batches.get(1, [0])[0] == n)
    assert "2 requests are waiting" in str(host.send(1).error())
    host.file("go").touch()
    assert [stream.y() for stream in streams] == [[0]] * 4


def test_async_executions_overlap(host):
    host.add(
        """
    def initialize(self, args):
        self.barrier = asyncio.Barrier(3)
    async def execute(self, requests):
        await self.barrier.wait()
        requests[0].get_response_sender().send(answer(6 // x_of(requests[0]).item()), FINAL)
    """,
        DECOUPLED,
    )
    first, second, third = (host.send(x) for x in (1, 0, 2))
    assert (first.y(), third.y()) == ([6], [3])
    assert "ZeroDivisionError" in str(second.error())


def test_a_model_sees_a_cancellation_while_it_executes(host):
    host.add(
        """
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        sender.send(answer(requests[0].is_cancelled()))
        while not sender.is_cancelled():
            time.sleep(0.002)
        sender.send(pb.InferenceResponse(error=pb.TritonError("", pb.TritonError.CANCELLED)), FINAL)
    """,
        DECOUPLED,
    )
    stream = host.send(0)
    host.wait_until(lambda: stream.responses)
    stream.request.cancel()
    assert stream.error().status == Status.CANCELLED
    assert stream.responses[0].outputs["y"].tolist() == [False]


def test_every_stream_ends_whatever_the_model_does(host):
    host.add(
        """
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        match x_of(requests[0])[0]:
            case 0:
                sender.send(answer(7))
            case 1:
                sender.send(answer(7))
                raise ValueError("midway")
            case 2:
                return [answer(7)]
            case 3:
                sender.send(answer(7), FINAL)
                sender.send(answer(8))
    """,
        DECOUPLED,
    )
    unfinished, broken, returned, overrun, ignored = (host.send(n) for n in range(5))
    assert unfinished.y() == overrun.y() == [7]
    assert "midway" in str(broken.error())
    assert broken.responses[0].outputs["y"].tolist() == [7]
    assert "must return None" in str(returned.error())
    assert "without answering" in str(ignored.error())


def test_a_model_that_is_not_decoupled_may_send_its_one_response(host):
    host.add("""
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        match x_of(requests[0])[0]:
            case 0:
                threading.Timer(0.01, sender.send, [answer(7), FINAL]).start()
                return [None]
            case 1:
                sender.send(answer(7))
                sender.send(flags=FINAL)
            case 2:
                sender.send(answer(7))
                sender.send(answer(8), FINAL)
            case 3:
                sender.send(flags=FINAL)
    """)
    assert [host.send(n).y() for n in range(3)] == [[7]] * 3
    assert "must send one response" in str(host.send(3).error())
