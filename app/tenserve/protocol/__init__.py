"""The messages of the Open Inference Protocol and of OpenAI's and Cohere's APIs."""
