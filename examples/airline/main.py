"""Settings. `app` is for uvicorn, and `team` for the `gravity` command."""

import os

from gravity import OpenAICompatible

from .agents import build_team
from .api import create_app
from .fake_model import make_fake_model

model = os.environ.get("MODEL") or make_fake_model
if base_url := os.environ.get("BASE_URL"):
    model = OpenAICompatible(os.environ["MODEL"], base_url=base_url, api_key=os.environ.get("API_KEY"))

team = build_team(os.environ["DATABASE_URL"], model)
app = create_app(team)
