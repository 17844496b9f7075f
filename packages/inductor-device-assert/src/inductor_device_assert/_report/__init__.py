"""From a failed check to an exception.

site     where the check is, and what it says
message  its `{name}` fields
failure  the site with the element that failed, as eager's error
eager    the same for `check`, where nothing is compiled
"""
