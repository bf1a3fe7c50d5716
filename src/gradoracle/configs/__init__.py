"""`gradoracle check-config`: does a user's own configuration give the right gradient?"""
