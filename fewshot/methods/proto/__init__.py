"""The prototypical network (Snell et al. 2017): a query belongs to the nearest class mean."""
