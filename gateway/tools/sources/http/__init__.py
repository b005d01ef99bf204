"""Tools that are HTTP requests, described by an OpenAPI document or in the configuration."""

from gateway.tools.sources.http.endpoints import EndpointSource
from gateway.tools.sources.http.openapi import OpenApiSource

__all__ = ["EndpointSource", "OpenApiSource"]
