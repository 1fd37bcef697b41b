"""WebShop: find and buy the product that an instruction describes."""

from stepcredit.envs.webshop.env import WebShop

__all__ = ["WebShop"]
