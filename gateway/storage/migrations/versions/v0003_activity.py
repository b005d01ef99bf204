"""Totals by the minute, for the console's overview."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "activity",
        Column("start", BigInteger, primary_key=True),
        Column("team", Text, primary_key=True),
        Column("tool", Text, primary_key=True),
        Column("band", Integer, primary_key=True),
        Column("begun", BigInteger, nullable=False),
        Column("failed", BigInteger, nullable=False),
        Column("microseconds", BigInteger, nullable=False),
        Column("rounds", BigInteger, nullable=False),
        Column("cached", BigInteger, nullable=False),
        Column("prompt_tokens", BigInteger, nullable=False),
        Column("completion_tokens", BigInteger, nullable=False),
        Column("saved_tokens", BigInteger, nullable=False),
        Column("nanodollars", BigInteger, nullable=False),
        Column("unpriced_rounds", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
