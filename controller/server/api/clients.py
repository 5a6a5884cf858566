"""Routes for edge clients."""

from fastapi import APIRouter

router = APIRouter(tags=["Clients"])
