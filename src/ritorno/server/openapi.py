"""Describes the table of routes in OpenAPI."""

import re
from importlib import metadata

from pydantic.json_schema import models_json_schema

from ritorno.server.answer import Json
from ritorno.server.routes import MODEL_ROUTES, SERVER_ROUTES

_RESPONSES = {
    "200": {"description": "The answer."},
    "default": {"description": "An error, whose cause is in `error.message`."},
}


def describe_routes(root_path: str, needs_key: bool) -> Json:
    references, schemas = models_json_schema(
        [(route.body, "validation") for route in MODEL_ROUTES.values()],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, Json] = {}
    for path, asked in MODEL_ROUTES.items():
        types = ["multipart/form-data"] * asked.takes_forms + ["application/json"]
        content = {kind: {"schema": references[asked.body, "validation"]} for kind in types}
        body = {"required": True, "content": content}
        paths[path] = {"post": {"requestBody": body, "responses": _RESPONSES}}
    for route in SERVER_ROUTES:
        path = route.path.replace(":path", "")
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ]
        paths.setdefault(path, {})[route.method.lower()] = {
            "summary": route.handler.__doc__,
            "parameters": parameters,
            "responses": _RESPONSES,
        }
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Ritorno", "version": metadata.version("ritorno")},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": schemes},
        "security": [{"key": []}] * needs_key,
    }
