"""The maths again, as plainly as it can be written: one sequence at a time through the model's own forward."""

import torch


def logp(model, prompt, completion, labels=None):
    ids = torch.tensor([[*prompt, *completion]], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float()
    each = logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
    return (each if labels is None else each[torch.tensor(labels) != -100]).double().sum()


def kto_loss(policy, reference, rows, beta, desirable_weight, undesirable_weight):
    """Rows are (prompt, completion, partner's completion, label). Returns the loss and z0."""
    with torch.no_grad():
        z0 = max(0.0, float(sum(logp(policy, x, y) - logp(reference, x, y) for x, _, y, _ in rows) / len(rows)))
    total = 0
    for prompt, completion, _, label in rows:
        r = logp(policy, prompt, completion) - logp(reference, prompt, completion).detach()
        if label:
            total += desirable_weight * (1 - torch.sigmoid(beta * (r - z0)))
        else:
            total += undesirable_weight * (1 - torch.sigmoid(beta * (z0 - r)))
    return total / len(rows), z0


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    expected = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    found = {name: p.grad for name, p in ours.named_parameters() if p.grad is not None}
    assert found.keys() == expected.keys()
    largest = max(float(gradient.abs().max()) for gradient in expected.values())
    assert largest > 0
    for name, gradient in expected.items():
        torch.testing.assert_close(
            found[name], gradient, rtol=0, atol=tolerance * largest, msg=lambda m, n=name: f"{n}: {m}"
        )
