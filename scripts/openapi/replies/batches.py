"""Replies of the Files and Batch APIs."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from scripts.openapi.replies.common import CachedTokens, Page, ReasoningTokens


class File(Struct, tag_field="object", tag="file"):
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"]
    status_details: None


class FileList(Page, tag_field="object", tag="list"):
    data: list[File]


class BatchFailure(Struct):
    code: str
    message: str
    param: str | None
    line: int | None


class BatchFailures(Struct, tag_field="object", tag="list"):
    data: list[BatchFailure]


class RequestCounts(Struct):
    total: int
    completed: int
    failed: int


class BatchUsage(Struct):
    input_tokens: int
    input_tokens_details: CachedTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class Batch(Struct, tag_field="object", tag="batch"):
    id: str
    status: Literal[
        "validating",
        "in_progress",
        "finalizing",
        "cancelling",
        "completed",
        "failed",
        "expired",
        "cancelled",
    ]
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None
    model: str | None
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    errors: BatchFailures | None
    created_at: int
    expires_at: int | None
    in_progress_at: int | None
    cancelling_at: int | None
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelled_at: int | None
    request_counts: RequestCounts
    usage: BatchUsage


class BatchList(Page, tag_field="object", tag="list"):
    data: list[Batch]
