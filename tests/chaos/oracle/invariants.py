"""The name of each kind of violation, as the report prints it."""

INVALID_ACCEPTED = "invalid completion accepted"
VALID_REJECTED = "valid completion rejected"
NOT_HANDED_OVER = "allowed completion not handed over"
ALTERED = "bytes altered"
WRONG_TEXT = "wrong text"
WRONG_USAGE = "wrong usage"
WRONG_CLIENT = "wrong client"
LEAKED = "rejected output leaked"
CLOSED = "rejected tool call or JSON closed"
WRONG_ERROR = "wrong error"
WRONG_TERMINATION = "wrong termination after an error"
WRONG_REQUEST = "wrong upstream request"
OVERBILLED = "billing bound exceeded"
UNREQUESTED_CALL = "correction prompted an unrequested tool call"
WRONG_VERDICT = "wrong verdict in a stream"
STOPPED_EARLY = "retries stopped early"  # It does not count if the log names a shared limit, such as the retry budget.
NOT_ADAPTED = "rejected request not adapted"
WRONG_ADAPTATIONS_HEADER = "wrong adaptations header"
LOST_IN_QUEUE = "request lost in the queue"
RETRY_AFTER_IGNORED = "retry delay ignored"
SILENCE_EXCEEDED = "silence limit exceeded"
EARLY_HEADERS = "headers sent early"

# The runner detects these.
HANG = "request hung"
PERMIT_LEAK = "concurrency permit leaked"
RESOURCE_LEAK = "resource leaked"
RETRY_AMPLIFICATION = "too many retries in an outage"
THROTTLE_NOT_RESET = "retries throttled after an outage"
WRONG_LOG = "unexpected log"
NOT_COVERED = "required event missing"
HARNESS_ERROR = "harness error"

# These assume that the proxy received each response that a server sent, which an unplanned timeout makes false.
TIMEOUT_SENSITIVE = {
    VALID_REJECTED,
    NOT_ADAPTED,
    NOT_HANDED_OVER,
    WRONG_ERROR,
    WRONG_REQUEST,
    STOPPED_EARLY,
    RETRY_AFTER_IGNORED,
}
