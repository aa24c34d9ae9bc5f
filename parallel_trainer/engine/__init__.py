"""Who computes where. `inline` defines a round; every other engine is tested to give its bits."""
