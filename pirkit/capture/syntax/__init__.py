"""Python source in, Python functions out: names, liveness and the rewriting of syntax trees."""
