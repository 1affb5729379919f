"""`orch ui`: a read-only dashboard of a project's XPs.

`server` starts it, `guard` decides who may ask, and `app` has the routes. The answers about many
XPs come from `listings`, `parallel` and `overlays`, and those about one or two from `pages`. The
page itself is plain JavaScript, in `static/`.
"""
