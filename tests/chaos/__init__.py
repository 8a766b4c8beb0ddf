"""Sends seeded random requests through a real proxy process: `python -m tests.chaos --calls N --seed S`.

    workload           generates each client request and the model's samples
    contract           states the documented guarantees of each profile
    adaptations        computes the edits that an adapted request may have
    appended_messages  parses the messages that the proxy appended to a request
    continuations      generates the model's output for a continuation request
    faults             injects a fault into one attempt
    rejections         rejects a request before generation, with a 400 or a 429
    upstream           serves the responses over HTTP, restarts, and corrupts idle connections
    client             sends a request, and reads the response, reads it slowly or disconnects
    parsing            parses a response, and rejects events that are out of order
    oracle             checks each upstream request and each client response
    proxy              controls the process under test, and reads its log and its resource usage
    runner             runs the phases, and counts events and violations

`--seed S --replay NUMBER` repeats one request of that run, and prints each upstream request and response.

`contract`, `adaptations`, `appended_messages`, `parsing` and `oracle` use no code of the proxy, so a bug in the proxy
cannot hide itself by also being in the oracle.
"""
