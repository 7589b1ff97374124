"""Each file here translates one HTTP API to megarl's one form of messages, and replies back.

Replies are checked against the types of the API's maker. The makers' request types would refuse
what other clients send, and do not say which fields were read, so requests have small models here.
"""
