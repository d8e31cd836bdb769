"""Create the tables of models and scores."""

import sqlalchemy as sql
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "tuneline_models",
        sql.Column("id", sql.Integer, primary_key=True),
        sql.Column("key", sql.Text, nullable=False, unique=True),
        sql.Column("name", sql.Text, nullable=False, index=True),
        sql.Column("run", sql.Text, nullable=False),
        sql.Column("commit", sql.Text),
        sql.Column("location", sql.Text, nullable=False),
        sql.Column("base_model", sql.Text),
        sql.Column("base_commit", sql.Text),
        sql.Column("trainer", sql.Text, nullable=False),
        sql.Column("creator", sql.Text, nullable=False),
        sql.Column("datasets", sql.JSON, nullable=False),
        sql.Column("settings", sql.JSON, nullable=False),
        sql.Column("started", sql.DateTime(timezone=True)),
        sql.Column("finished", sql.DateTime(timezone=True)),
        sql.Column("registered", sql.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "tuneline_scores",
        sql.Column("id", sql.Integer, primary_key=True),
        sql.Column(
            "model_id",
            sql.Integer,
            sql.ForeignKey("tuneline_models.id", ondelete="CASCADE"),
            nullable=False,
            index=True,
        ),
        sql.Column("task", sql.Text, nullable=False),
        sql.Column("metric", sql.Text, nullable=False),
        sql.Column("filter", sql.Text, nullable=False),
        sql.Column("value", sql.Double, nullable=False),
        sql.Column("stderr", sql.Double),
        sql.Column("seed", sql.BigInteger),
        sql.Column("model", sql.Text, nullable=False),
        sql.Column("revision", sql.Text),
        sql.Column("template", sql.Text),
        sql.Column("harness", sql.Text, nullable=False),
        sql.Column("rows", sql.Integer),
    )
