// pi loads a provider only from its models.json or from an extension. agents.py defines this provider.
export default (pi) => {
  pi.registerProvider("finish-guard", JSON.parse(process.env.PI_FINISH_GUARD_PROVIDER));

  // When the context is full, pi discards the error and compacts, but `pi --print` exits with 0 before that.
  let error;
  pi.on("message_end", ({ message }) => void (error = message.errorMessage));
  pi.on("session_shutdown", (_, { hasUI }) => {
    if (hasUI || !error?.includes("context_length_exceeded")) return;
    console.error(error);
    process.exitCode = 1;
  });
};
