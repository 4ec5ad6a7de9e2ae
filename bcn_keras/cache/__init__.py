"""Shows what the cache holds, or clears it. No run or picture of yours is in it.

python -m bcn_keras.cache --clear
"""
