"""What a trainer trained on, in a form that both sides can produce."""

import hashlib
import json


def fingerprint(sequences):
    """Count and hash (prompt ids, completion ids) pairs, in any order."""
    digests, tokens = [], 0
    for prompt, completion in sequences:
        digests.append(hashlib.sha256(json.dumps([prompt, completion]).encode()).hexdigest())
        tokens += len(prompt) + len(completion)
    digest = hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:16]
    return {"sequences": len(digests), "tokens": tokens, "digest": digest}
