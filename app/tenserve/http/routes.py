"""The one table of routes."""

import asyncio
from typing import Any

from tenserve.http import openapi
from tenserve.http.exchange import Exchange
from tenserve.http.handlers import generation, inference, metrics, models, server, tasks
from tenserve.http.router import Route
from tenserve.protocol import cohere, completion_replies, completion_requests, openai, task_messages
from tenserve.serving.access import Permission
from tenserve.serving.service import Service
from tenserve.wire import messages

OPEN, API, ADMIN = Permission.OPEN, Permission.API, Permission.ADMIN

_BINARY = ["application/octet-stream"]
_IMAGES = ["image/jpeg", "image/png", "image/webp", "multipart/form-data"]


async def _document(service: Service, _: Exchange) -> dict[str, Any]:
    served = service.catalog.models()
    return await asyncio.to_thread(openapi.document, ROUTES, served, service.settings)


# fmt: off
ROUTES = [
    Route("POST", "M/predict", API, inference.predict, "inference",
          body=messages.PredictRequest, reply=messages.PredictResponse,
          request_media=["text/csv"], example=inference.predict_example),
    Route("POST", "M/infer", API, inference.infer, "inference",
          body=messages.InferRequest, reply=messages.InferResponse,
          request_media=_BINARY, reply_media=_BINARY, example=inference.infer_example),

    Route("POST", "/v1/embeddings", API, tasks.embeddings, "tasks",
          body=openai.EmbeddingRequest, reply=openai.EmbeddingList, error=openai.error_body,
          serves=tasks.embeds, example=tasks.example),
    *(Route("POST", path, API, tasks.rerank, "tasks",
            body=cohere.RerankRequest, reply=cohere.RerankResponse, error=cohere.error_body,
            serves=tasks.reranks, example=tasks.example) for path in ("/v1/rerank", "/v2/rerank")),
    Route("POST", "M/classify", API, tasks.classify, "tasks", query=task_messages.ClassifyQuery,
          body=task_messages.ClassifyRequest, reply=task_messages.ClassifyResponse,
          request_media=_IMAGES, serves=tasks.classifies, example=tasks.classify_example),
    Route("GET", "/v1/models", API, tasks.openai_models, "tasks",
          error=openai.error_body, serves=tasks.has_task),
    Route("GET", "/v1/models/{name}", API, tasks.openai_model, "tasks",
          error=openai.error_body, serves=tasks.has_task),

    Route("POST", "/v1/chat/completions", API, generation.chat, "generation",
          body=completion_requests.ChatRequest, reply=completion_replies.ChatCompletion,
          reply_media=[generation.EVENTS], error=openai.error_body,
          serves=generation.generates, example=generation.chat_example),
    Route("POST", "/v1/completions", API, generation.complete, "generation",
          body=completion_requests.CompletionRequest, reply=completion_replies.TextCompletion,
          reply_media=[generation.EVENTS], error=openai.error_body,
          serves=generation.generates, example=generation.completion_example),
    Route("POST", "M/generate", API, generation.generate, "generation",
          body=completion_requests.GenerateRequest, reply=completion_replies.GenerateResponse,
          serves=generation.generates, example=generation.generate_example),
    Route("POST", "M/generate_stream", API, generation.generate_stream, "generation",
          body=completion_requests.GenerateRequest, reply_media=[generation.EVENTS],
          serves=generation.generates, example=generation.generate_example),

    Route("GET", "/v2/health/live", OPEN, server.live, "health"),
    Route("GET", "/v2/health/ready", OPEN, server.ready, "health"),
    Route("GET", "M/ready", OPEN, server.model_ready, "health"),

    Route("GET", "/v2", API, server.metadata, "server"),
    Route("GET", "/v2/", API, server.metadata),
    Route("GET", "/v2/models", API, models.names, "server"),
    Route("GET", "/v2/models/stats", API, models.statistics, "server"),
    Route("GET", "/metrics", API, metrics.metrics, "server", reply_media=[metrics.MEDIA_TYPE]),

    Route("GET", "M", API, models.metadata, "models"),
    Route("GET", "M/config", API, models.configuration, "models"),
    Route("GET", "M/stats", API, models.statistics, "models"),
    Route("GET", "M/nodes", API, models.nodes, "models", query=models.NodeQuery),
    Route("GET", "M/nodes/{id}", API, models.node, "models"),
    Route("GET", "M/example", API, models.example, "models",
          query=models.ExampleQuery, reply=messages.PredictRequest),

    Route("POST", "/v2/repository/index", API, server.index, "repository",
          body=messages.IndexRequest),
    Route("POST", "/v2/repository/models/{name}/load", ADMIN, server.load, "repository",
          body=messages.ControlRequest),
    Route("POST", "/v2/repository/models/{name}/unload", ADMIN, server.unload, "repository",
          body=messages.ControlRequest),

    Route("GET", "/", OPEN, server.console),
    Route("GET", "/console/{file}", OPEN, server.console),
    Route("GET", "/docs", OPEN, server.docs),
    Route("GET", "/openapi.json", OPEN, _document),
]
# fmt: on
