"""Stored responses."""

from alembic import op
from sqlalchemy import Column, Double, Index, LargeBinary, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "responses",
        Column("id", Text, primary_key=True),
        Column("previous_id", Text),
        Column("run_id", Text, nullable=False),
        Column("key_name", Text, nullable=False),
        Column("end_user", Text, nullable=False),
        Column("expires_at", Double, nullable=False),
        Column("output", LargeBinary, nullable=False),
        Column("input", LargeBinary, nullable=False),
        Column("envelope", LargeBinary, nullable=False),
        Index("responses_by_run", "run_id"),
        Index("responses_by_expiry", "expires_at"),
    )
