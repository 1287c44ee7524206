from raykto.orchestrator.cluster.mailbox import Mailbox
from raykto.workers.model.sizing.memory import Fit


def test_running_out_of_memory_shrinks_then_says_what_to_change():
    mailbox, tried = Mailbox(Fit(4096, False, False), longest=1500, may_shard=True), []
    for _ in range(5):
        mailbox.failed(["OutOfMemoryError: CUDA out of memory"])
        tried.append(mailbox.shrunk_fit())
    error = mailbox.collect(False)[-1].error
    assert tried[:4] == [
        Fit(2048, False, False),
        Fit(1500, False, False),
        Fit(1500, True, False),
        Fit(1500, True, True),
    ]
    assert "--max_length" in str(error)
