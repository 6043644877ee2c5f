"""WebShop (Yao et al.): find and buy the product that an instruction asks for.

The suite is part of every config, so it alone can be imported without the extra `webshop`.
"""

from .suite import WebShopSuite

__all__ = ["WebShopSuite"]
