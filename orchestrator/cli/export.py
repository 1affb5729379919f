from .share import export as export
