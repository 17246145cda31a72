"""What each object shows of itself: one tree of parts, rendered as text or as HTML."""
