// A JVM with default options. It maps /tmp/hsperfdata_USER/PID, which changes all the time.
class Count {
    public static void main(String[] words) throws Exception {
        for (int step = 1; ; step++) {
            System.out.println(step);
            Thread.sleep(100);
        }
    }
}
