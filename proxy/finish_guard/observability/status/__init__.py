"""The status page: the history that it shows, its diagnosis, and its HTML.

history         counts in three time windows, and the latest requests with an error, in bounded memory
activity        the requests in progress, and the latest results of all apps and of each app
scope           the data for one app or for all apps, and the notice type
failures        notices about requests that fail
waiting         notices about a silent upstream, queues and slow requests
idle_timeout    the notice about a gateway that closes silent connections
notices         selects and orders the notices; the first is the headline
search          finds requests by id, and apps by name
chart           the bars for a time window
page            renders templates/, and defines the security headers
"""
