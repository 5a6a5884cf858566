"""Routes for IKEv2 gateways."""

from fastapi import APIRouter

router = APIRouter(tags=["Gateways"])
