"""WebShop (Yao et al.), with the pages, ranking and reward of AgentGym's version, but no Java or Flask."""

# The suite is part of every config, so it alone can be imported without the extra `webshop`.
from .suite import WebShopSuite

__all__ = ["WebShopSuite"]
