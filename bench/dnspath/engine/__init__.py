"""The load: arrivals, the socket loop and Locust users. No other package imports locust or gevent."""
