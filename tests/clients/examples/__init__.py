"""Each framework's examples of structured output and of a tool loop, in the form that its documentation shows.

They use the framework's OpenAI provider. Only the base URL, the key and the model differ from an OpenAI application.
Each takes a `Job`, and returns the structured output as a dictionary, or the final text.
"""
