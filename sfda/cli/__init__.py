"""``sfda fit``, ``test`` and ``predict``: a thin LightningCLI."""
